"""What is known about a system before any data: channels, domains, equation text."""
