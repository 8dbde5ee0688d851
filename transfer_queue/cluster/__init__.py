"""Starting, naming and finding deployments. The library uses Ray only here, and imports it only when it must."""
