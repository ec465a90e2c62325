"""Rates and their intervals, and SSIM."""
