"""The built-in rules. To add one, put a file here with a function under `@rule`. Nothing else lists them."""
