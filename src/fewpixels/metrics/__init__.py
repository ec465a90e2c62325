"""Rates and their intervals, SSIM, and localisation."""
