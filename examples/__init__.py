"""Small applications that use only the public API."""
