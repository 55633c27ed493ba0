"""One renderer and one thin driver binding for each API."""
