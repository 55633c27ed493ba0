"""What torch calls for each operator. Most are recorded, and the rest take some other way."""
