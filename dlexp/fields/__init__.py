"""A field says what a sample's stored bytes mean, and decodes them."""
