"""Billing: a Django project with one app."""
