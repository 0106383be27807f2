"""Views, layouts and tensor maps. They need no device."""
