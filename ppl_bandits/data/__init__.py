"""From users' labels, frames and numbers to checked arrays, and the store of rows."""
