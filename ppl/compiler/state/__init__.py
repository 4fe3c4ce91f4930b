"""Notices when Python state or memory that a program was recorded with has changed."""
