"""Small programs, each written once and run both eagerly and compiled."""
