"""From an imported graph to an ordered list of fragments, one for each kernel."""
