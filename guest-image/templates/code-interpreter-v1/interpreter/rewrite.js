// Turns a cell into a script that V8 can run after any other cell.
//
// What only a module may say is said in other words. And each name that the cell declares at its top
// level becomes a property of the global object, since V8 lets no cell declare a name again in
// another way than before, such as with `const` after `import`.
'use strict';

const acorn = require('acorn');
const walk = require('acorn-walk');

// The names that a declaration's pattern binds.
function namesIn(pattern) {
  switch (pattern?.type) {
    case 'Identifier': return [pattern.name];
    case 'ObjectPattern': return pattern.properties.flatMap((it) => namesIn(it.value ?? it));
    case 'ArrayPattern': return pattern.elements.flatMap(namesIn);
    case 'AssignmentPattern': return namesIn(pattern.left);
    case 'RestElement': return namesIn(pattern.argument);
    default: return [];
  }
}

// Returns the script, and the names to pass to `declare` before it runs.
function rewrite(code) {
  const options = { ecmaVersion: 'latest', allowAwaitOutsideFunction: true, allowImportExportEverywhere: true };
  const tree = acorn.parse(code, options);
  const [edits, declared] = [[], []];
  const insert = (at, words) => edits.push([at, at, words]);
  // It is a declaration, so that it doesn't become the cell's value.
  const lock = (names) => `;var {} = __kernel.lock(${JSON.stringify(names)});`;

  walk.simple(tree, {
    ImportExpression: ({ start }) => edits.push([start, start + 'import'.length, '__kernel.import']),
    ImportDeclaration({ start, end, source, specifiers }) {
      const loaded = `(await __kernel.import(${source.raw}))`;
      const bindings = specifiers.map(({ type, imported, local }) => {
        const name = JSON.stringify(imported?.name ?? imported?.value ?? 'default');
        declared.push(local.name);
        return `${local.name} = ${loaded}${type === 'ImportNamespaceSpecifier' ? '' : `[${name}]`}`;
      });
      edits.push([start, end, bindings.length ? `var ${bindings.join(', ')};` : `void ${loaded};`]);
    },
    ExportNamedDeclaration: ({ start, end, declaration }) => edits.push([start, declaration?.start ?? end, '']),
  });
  for (const node of tree.body.map((it) => (it.type === 'ExportNamedDeclaration' && it.declaration) || it)) {
    if (node.type === 'VariableDeclaration') {
      const names = node.declarations.flatMap((it) => namesIn(it.id));
      declared.push(...names);
      edits.push([node.start, node.start + node.kind.length, 'var'.padEnd(node.kind.length)]);
      if (node.kind === 'const') insert(node.end, lock(names));
      if (node.kind === 'let') node.declarations.filter((it) => !it.init).forEach((it) => insert(it.end, ' = void 0'));
      if (node.kind === 'let') insert(node.end, ';');
    } else if (node.type === 'ClassDeclaration') {
      declared.push(node.id.name);
      edits.push([node.start, node.start + 'class'.length, `var ${node.id.name} = class`]);
      insert(node.end, ';');
    } else if (node.type === 'FunctionDeclaration') {
      declared.push(node.id.name);
    }
  }
  // From the end, so that the positions hold. Edits at one position keep their order.
  edits.sort((a, b) => a[0] - b[0] || a[1] - b[1]).reverse();
  const script = edits.reduce((text, [start, end, words]) => text.slice(0, start) + words + text.slice(end), code);
  return { script, declared };
}

// Makes each name one that can be assigned, whatever it was before.
function declare(names) {
  for (const name of names) {
    Reflect.defineProperty(globalThis, name, { value: globalThis[name], writable: true, configurable: true });
  }
}

// Makes each name a constant, until a cell declares it again.
function lock(names) {
  for (const name of names) {
    const value = globalThis[name];
    const set = () => { throw new TypeError('Assignment to constant variable.'); };
    Reflect.defineProperty(globalThis, name, { get: () => value, set });
  }
  return names;
}

module.exports = { declare, lock, rewrite };
