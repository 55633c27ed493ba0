"""The tape of operations, when it runs, and how its laziness is kept from showing."""
