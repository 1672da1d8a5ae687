"""File formats, migrations, and writes that stay atomic after a kill or on a full disk."""
