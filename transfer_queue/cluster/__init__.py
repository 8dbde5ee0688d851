"""Starting, naming and finding deployments. The library uses Ray only here, and imports it only when it must.

- `discovery` finds a deployment, by its record or by its name on Ray.
- `local` finds, joins, starts and ends Ray clusters on this host.
- `deployment` starts, resizes and ends a deployment on Ray, and `placement` chooses the nodes for its units.
- `actors` are the Ray actors that hold the servers. `launch` restarts a server, and `starter` ties it to a job.
- `standalone` runs the same servers as plain processes.
- `services` builds the servers from the settings, for both of those.
- `metrics` and `scrapes` are the Prometheus endpoint.
"""
