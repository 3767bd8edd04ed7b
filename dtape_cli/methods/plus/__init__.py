"""dtape-plus, the default method. docs/method.md gives its reasons."""
