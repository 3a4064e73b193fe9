# Fills /layer with what `mcp-gateway` has over `base`. Runs inside a copy of `base`, as root, with
# this folder and the recipe of `docker` in /recipe, and the files of Docker's packages in /packages.
set -eu

bash /recipe/setup-docker.sh

# The gateway has its libraries to itself, so that no `pip install` in a sandbox can break it.
home=/layer/opt/sandboxd/mcp-gateway
pip install --quiet --no-cache-dir --no-compile --only-binary :all: --no-deps --require-hashes \
    --requirement /recipe/requirements.txt --target $home
cp -r /recipe/gateway $home
install /recipe/start-gateway.sh /layer/usr/bin/start-mcp-gateway
install /recipe/command.sh /layer/usr/bin/mcp-gateway

# As in `base`, bytecode must name the time that its source has in the image.
find $home -name '*.py' -exec touch --date="@$SOURCE_DATE_EPOCH" {} +
PYTHONHASHSEED=0 python3 -B -m compileall -qq -j0 --invalidation-mode timestamp -s /layer -p / $home
