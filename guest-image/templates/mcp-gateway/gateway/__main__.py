import asyncio
import logging

from .service import Gateway

logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
logging.getLogger("gateway").setLevel(logging.INFO)
asyncio.run(Gateway().serve())
