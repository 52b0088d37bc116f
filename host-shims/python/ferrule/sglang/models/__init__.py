"""SGLang imports each module here, and registers its EntryClass."""
