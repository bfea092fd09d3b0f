"""What a program can run on. A provider's SDK is imported only when its backend is made."""
