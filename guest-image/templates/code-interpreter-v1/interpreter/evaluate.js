// Runs cells for node_kernel.py: a JSON string to a line on stdin, and for each a line of JSON on
// the descriptor that the first argument names. V8's console mode lets a cell await at its top
// level.
'use strict';

const { spawnSync } = require('node:child_process');
const fs = require('node:fs');
const { Session } = require('node:inspector');
const Module = require('node:module');
const readline = require('node:readline');
const util = require('node:util');
const vm = require('node:vm');
const { declare, lock, rewrite } = require('./rewrite.js');

// A cell may give these names to values of its own.
const { Error, JSON, Number, Promise, String, console, process } = globalThis;

const [replies, language] = process.argv.slice(2);
const session = new Session();
session.connect();

// Packages are found from the context's folder.
const here = `${process.cwd()}/cell.js`;
const importer = new Module(here);
importer._compile('module.exports = (name, options) => import(name, options)', here);
globalThis.require = Module.createRequire(here);
const hidden = { import: importer.exports, lock };
Object.defineProperty(globalThis, '__kernel', { value: hidden });

function withoutTypes(code) {
  const settings = '--tsconfig-raw={"compilerOptions":{"verbatimModuleSyntax":true}}';
  const options = { input: code, encoding: 'utf8', maxBuffer: Infinity };
  const done = spawnSync('/usr/bin/esbuild', ['--loader=ts', '--log-level=error', settings], options);
  if (done.status !== 0) throw done.error ?? new SyntaxError(done.stderr.trim());
  return done.stdout;
}

// The value that the inspector's handle stands for.
function valueOf({ objectId, value, unserializableValue }) {
  const call = {
    functionDeclaration: 'function (value) { this.value = value }',
    arguments: [{ objectId, value, unserializableValue }],
  };
  session.post('Runtime.evaluate', { expression: '__kernel', objectGroup: 'cell' }, (_, { result }) =>
    session.post('Runtime.callFunctionOn', { ...call, objectId: result.objectId }));
  return hidden.value;
}

let interrupt = () => {};
process.on('SIGINT', () => interrupt());

function evaluate(expression) {
  return new Promise((resolve, reject) => {
    interrupt = () => reject(new Error('the cell was interrupted'));
    hidden.begin = () =>
      session.post('Runtime.evaluate', { expression, replMode: true, objectGroup: 'cell' }, (error, done) => {
        if (error) return reject(error);
        if (done.exceptionDetails) return reject(valueOf(done.exceptionDetails.exception));
        resolve(valueOf(done.result));
      });
    // This is what stops a loop that never yields.
    vm.runInThisContext('__kernel.begin()', { breakOnSigint: true });
  });
}

async function reply(code) {
  try {
    const { script, declared } = rewrite(language === 'typescript' ? withoutTypes(code) : code);
    declare(declared);
    const value = await evaluate(script);
    return value === undefined ? {} : { data: { 'text/plain': util.inspect(value) } };
  } catch (error) {
    const [ename, evalue] = util.types.isNativeError(error) ? [error.name, error.message] : ['Error', util.format('%s', error)];
    return { error: { ename: String(ename), evalue: String(evalue), traceback: [util.inspect(error)] } };
  } finally {
    session.post('Runtime.releaseObjectGroup', { objectGroup: 'cell' });
  }
}

// A timer or a promise that fails later doesn't end the context.
process.on('uncaughtException', (error) => console.error(error));

const send = (message) => fs.writeFileSync(Number(replies), `${JSON.stringify(message)}\n`);
const cells = readline.createInterface({ input: process.stdin });
cells.on('line', async (line) => send(await reply(JSON.parse(line))));
cells.on('close', () => process.exit());
// Otherwise what a full pipe refuses is written later, after its cell's reply.
for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);
send({});
