"""The decorators with which users declare what to check. They refuse a wrong declaration where it is written."""
