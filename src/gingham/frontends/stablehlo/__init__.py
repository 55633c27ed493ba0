"""The importer: from StableHLO modules to graphs."""
