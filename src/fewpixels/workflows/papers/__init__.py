"""The experiments of the SAIF and FSAA papers."""
