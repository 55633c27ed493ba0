"""What every other folder needs: settings, errors, messages, element types and files."""
