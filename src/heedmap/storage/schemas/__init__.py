"""The schemas of all JSON files that heedmap stores.

A schema field has the name of the attribute that it stores. That name is also its key, unless the
field has an `alias`: to rename an attribute, rename its field and set the old name as the alias.
Fields have no defaults and unknown keys are rejected, so a mismatch raises an error instead of
resetting a setting. `storage.migrations` supplies the keys that older files lack.
"""
