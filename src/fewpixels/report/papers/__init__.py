"""The papers' tables and figures, with ours beside the published ones."""
