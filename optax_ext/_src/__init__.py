"""The implementation. Each folder imports only from those before it in docs/architecture.md."""
