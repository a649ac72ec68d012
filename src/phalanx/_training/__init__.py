"""The simulator: models, clients and the server, in PyTorch."""
