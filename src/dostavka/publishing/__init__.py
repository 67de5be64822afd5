"""Writing messages in the application's transaction: publish, send, delays and the save hook's common part."""
