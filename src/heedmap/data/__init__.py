"""The data types that pipeline stages exchange."""
