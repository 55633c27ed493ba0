"""The tensor IR, and the importer that builds it from StableHLO."""
