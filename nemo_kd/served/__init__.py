"""A model behind an HTTP API: `client` reaches it, `server` and its `protocols` teach, and `chat` writes answers."""
