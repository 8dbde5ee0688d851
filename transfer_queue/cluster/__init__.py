"""Starting, naming and finding deployments. The library uses Ray only here, and imports it only when it must.

- `discovery` finds a deployment, by its record or by its name on Ray.
- `local` finds, joins, starts and ends Ray clusters on this host.
- `deployment` starts and ends a deployment on Ray.
- `scaler` adds and drains its units, with `scaler_jobs`. `placement` decides which, from what `ray_nodes` has learnt,
  and `unit_actors` creates and ends their actors.
- `actors` are the Ray actors that hold the servers. `launch` restarts a server, and `starter` ties it to a job.
- `standalone` runs the same servers as plain processes.
- `services` builds the servers from the settings, for both of those.
- `metrics` and `scrapes` are the Prometheus endpoint.
"""
