"""The running nodes, and all that they need from the outside world. docs/layout.md is the map."""
