"""Files on any file system: reading text, hashing, locking, writing in one step, the cache, and the Hub."""
