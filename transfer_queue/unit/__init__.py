"""A storage unit: extents in an arena, served as opaque bytes."""
