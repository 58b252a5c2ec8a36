"""Watches frozen weights, so that no engine serves a call with stale ones."""
