# Fills /layer with what `code-interpreter-v1` has over `base`. Runs inside a copy of `base`, as
# root, with this folder in /recipe and the files of `packages` in /packages.
set -eu

pip install --quiet --no-cache-dir --no-compile --no-warn-script-location --ignore-installed \
    --only-binary :all: --no-deps --require-hashes --requirement /recipe/requirements.txt --root /layer
install -D /packages/usr/bin/esbuild /layer/usr/bin/esbuild
install -D -m 644 {/packages,/layer}/usr/share/doc/esbuild/copyright

install -D /recipe/start.sh /layer/opt/sandboxd/start-interpreter
cp -r /recipe/interpreter /layer/opt/sandboxd/
# Templates that were written for E2B's interpreter start it by this name.
install -d -m 700 /layer/root
mkdir /layer/root/.jupyter
ln -s /opt/sandboxd/start-interpreter /layer/root/.jupyter/start-up.sh

# As in `base`, bytecode must name the time that its source has in the image.
find /layer -name '*.py' -exec touch --date="@$SOURCE_DATE_EPOCH" {} +
PYTHONHASHSEED=0 python3 -B -m compileall -qq -j0 --invalidation-mode timestamp -x /tests/ \
    -s /layer -p / /layer
# The list of fonts takes long to make in a guest.
HOME=/layer/root PYTHONPATH=$(echo /layer/usr/local/lib/python3*/dist-packages) \
    python3 -B -c 'import matplotlib.font_manager'
chmod -R a+rwX /layer/usr/local
