import os

LIST_INVOICES = '''

def list_invoices(customer_id: str, auth: str, region: str) -> list:
    """List a customer's invoices."""
    return []
'''


def prepare(reader):
    reader.write("shop.py", (reader.folder / "shop.py").read_text() + LIST_INVOICES)
    os.environ.update(REFUND_LIMIT="500", DB_HOST="db.example.com", DATA_FOLDER="data")
