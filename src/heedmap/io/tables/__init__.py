"""Parsing of CSV, TSV, XLSX and DataFrame tables into columns of strings."""
