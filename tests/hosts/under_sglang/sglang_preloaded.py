"""SGLang, imported once by a fork server. Each of a server's three processes would take as long."""

import importlib

from sglang.srt.plugins import load_plugins

load_plugins()
importlib.import_module("sglang.srt.entrypoints.http_server")
importlib.import_module("ferrule.sglang.models.causal_lm")
