"""All that the device needs of torch's private Python and of its C++ objects."""
