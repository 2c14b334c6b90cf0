"""Files on any file system: reading text, hashing, locking, ownership, privacy, the cache, and the Hub."""
