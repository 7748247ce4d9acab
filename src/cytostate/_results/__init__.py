"""The stored result format: keys, serialization, provenance, and the reader and writer."""
