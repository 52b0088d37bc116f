"""Changing a saved model's JSON files."""

import json


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def edit_config(folder, drop=(), **changes):
    edit_json(folder / "config.json", drop, **changes)
