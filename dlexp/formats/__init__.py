"""A format says where a sample's bytes are."""
