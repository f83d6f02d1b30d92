"""Front doors for other libraries: `botorch`, `transformers` and `lightning`.

Each is a module to import by name, and needs the extra of that name.
"""
