"""From users' labels, frames and numbers to checked arrays."""
