"""From a fragment to a kernel, in an IR that knows no API's syntax."""
