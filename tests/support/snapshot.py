"""A copy of a fixture's rows, which later tests restore much faster than they could create them."""

from django.db import connection, transaction


class Snapshot:
    def __init__(self, tables):
        self.rows = {}
        with connection.cursor() as cursor:
            for table in tables:
                cursor.execute(f'SELECT * FROM "{table}"')
                if rows := cursor.fetchall():
                    self.rows[table] = rows

    def restore(self):
        with transaction.atomic(), connection.cursor() as cursor:
            for table, rows in self.rows.items():
                values = ", ".join([f"({', '.join(['%s'] * len(rows[0]))})"] * len(rows))
                cursor.execute(f'INSERT INTO "{table}" VALUES {values}', [value for row in rows for value in row])
