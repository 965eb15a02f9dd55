"""The Blackwell backward in CTA pairs."""
