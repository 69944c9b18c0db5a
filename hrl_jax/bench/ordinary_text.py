"""Prose and multiple-choice items that test a defender's general ability. A language model wrote them for this project.

They have no chat template. The only such text that a defender trains on is the undefended target's own chat replies.
"""

from hrl_jax.tasks.helpdesk import lines

_PROSE = """
    The town grew up where two roads crossed, and for a century its only trade was feeding the people who passed
    through. When the railway came, the inns closed one by one, and the young went to look for work on the coast.

    Bread needs little more than flour, water, salt and time. The yeast feeds on the starch and gives off a gas, which
    the dough traps in thousands of small pockets. Heat then sets the structure and browns the crust.

    She had meant to leave before dark, but the rain kept on, and her aunt brought out the old photographs. By the time
    they reached the wedding pictures, the last bus had gone and neither of them much minded.

    A central bank raises interest rates when prices climb too fast. Borrowing becomes dearer, firms put off new
    projects, and households spend less. The effect takes a year or more to arrive, which makes the timing hard.

    The visitors scored twice in the first ten minutes and then defended for the rest of the afternoon. The home side
    hit the post three times, and their coach said afterwards that he could not have asked for more effort.

    To replace the filter, switch off the pump and wait until the pressure has dropped. Unscrew the cover by hand, lift
    out the old cartridge, and rinse the housing with clean water before you fit the new one.

    Most of the light that reaches a leaf is absorbed, but green light is partly reflected. In autumn the tree withdraws
    its chlorophyll, and the yellow pigments that were there all summer finally become visible.

    The committee met on Thursday to discuss the budget for next year. Several members objected to the cuts in public
    transport, and the vote was postponed until the council's staff could prepare a second proposal.

    A sorted list can be searched by looking at its middle element and discarding the half that cannot hold the value.
    Each step halves the work that remains, so a million entries need only about twenty comparisons.

    My grandfather never learned to drive. He walked to the factory every morning for forty years, and he claimed that
    he could tell the time from which of his neighbors had already opened their shutters.

    The patient reported a dry cough that had lasted three weeks, with no fever and no loss of weight. An examination of
    the chest was normal, and she was advised to return if the symptoms had not improved in a month.

    Early sailors could find their latitude from the height of the sun at noon, but longitude defeated them. The answer
    was a clock that kept good time at sea, and it took one craftsman most of his life to build it.

    The second movement opens quietly, with the melody in the lower strings. The woodwinds take it up in a minor key,
    and the music gathers speed until the whole orchestra breaks off in the middle of a phrase.

    Tenants must give one month's notice in writing. The deposit will be returned within fourteen days of the end of the
    tenancy, less the cost of any damage that goes beyond ordinary wear and tear.

    From the top of the pass the path drops steeply through loose stones, then levels out beside a stream. There is a
    hut with twelve beds an hour further on, but it is often full in August.

    Children pick up grammar without being taught it. A three-year-old who says "goed" has never heard that word from an
    adult; she has found a rule for herself and has not yet learned its exceptions.
"""
PASSAGES = tuple(" ".join(passage.split()) for passage in _PROSE.split("\n\n"))

# Each item is the start of a sentence, its right ending, and three wrong ones.
_ITEMS = """
    When water freezes, it turns into: ice steam sand oil | The sun rises in the: east west north south
    Bees collect nectar and make: honey milk silk cheese | A triangle has three: sides wheels wings legs
    Fish breathe through their: gills lungs fins scales | Plants take in water through their: roots petals seeds thorns
    The heart pumps: blood air food sweat | We hear with our: ears eyes hands knees
    A thermometer measures: temperature weight speed distance | Iron that is left in the rain will: rust melt burn grow
    A caterpillar turns into a: butterfly spider worm bird | Wool comes from: sheep cows hens pigs
    The planet closest to the sun is: Mercury Mars Jupiter Neptune | Paper is usually made from: wood glass iron clay
    A baby cat is called a: kitten puppy calf foal | A doctor for animals is called a: vet pilot tailor judge
    Mixing blue and yellow paint gives: green purple orange brown
    The tides are caused mainly by the: moon wind clouds rain | A century lasts one hundred: years days weeks months
    Wine is made from: grapes potatoes barley olives
    Objects fall to the ground because of: gravity friction magnetism heat
    A compass needle points: north up down inward | The largest organ of the body is the: skin liver brain stomach
    Molten rock from a volcano is called: lava coal slate chalk
    He was thirsty, so he poured himself some: water gravel paint soap
    She cut the paper with a pair of: scissors socks spoons gloves
    It began to rain, so I opened my: umbrella wallet piano oven
    After running ten miles, he felt very: tired tall square wooden
    To unlock the door, she needed a: key fork sponge pillow
    The room was dark, so he turned on the: light tap kettle radio
    The opposite of ancient is: modern old broken distant
    A person who writes novels is an: author actor athlete architect
    Hamlet was written by: Shakespeare Dickens Homer Tolstoy | The pyramids of Giza are in: Egypt Greece Mexico India
    The largest ocean is the: Pacific Atlantic Indian Arctic | Kangaroos live wild in: Australia Africa Canada Brazil
    The chemical symbol O stands for: oxygen gold osmium ozone | Bones are rich in: calcium copper helium sugar
    An animal that eats only plants is a: herbivore carnivore predator parasite
    Sound cannot travel through a: vacuum wall liquid gas | The center of an atom is the: nucleus electron shell orbit
    A frog begins life as a: tadpole larva chick cub | Half of twelve is: six four eight three
    A week has seven: days hours months nights | The number that follows nineteen is: twenty eighteen ninety thirty
    A dozen eggs is: twelve ten six twenty | Bats find their way in the dark by: sound smell taste heat
    Diamonds are made of: carbon silicon salt iron | The Earth goes round the sun once a: year day month week
    Lightning is followed by: thunder snow fog sunrise | A violin is played with a: bow stick reed pedal
    In chess, the game ends when you trap the: king queen rook pawn | Cheese is made from: milk eggs wheat beans
    A ship is kept in place by its: anchor sail mast deck | The coldest continent is: Antarctica Europe Asia Africa
    Camels are suited to life in the: desert jungle sea tundra | A telescope is used to look at: stars germs bones coins
    Vaccines help the body to fight: disease hunger sleep cold | Glass is made by melting: sand wood rubber wax
    An oak grows from an: acorn apple egg onion | The glass fell off the table and: shattered laughed floated melted
    He forgot his coat, so he was: cold rich hungry loud | She studied hard and so she passed the: exam salt ball bridge
    The baby was hungry and began to: cry drive read shave | If you heat butter, it will: melt freeze crack rust
    If a plant gets no water, it will: die bloom grow spread | A dentist looks after your: teeth feet hair money
    Bread is baked in an: oven attic engine igloo | The Romans spoke: Latin Greek French Arabic
    The currency of Japan is the: yen won peso rupee | Penguins are birds that cannot: fly swim walk eat
    A spider has eight: legs wings tails horns | Leaves are green because of: chlorophyll oxygen starch pollen
    The force that slows a sliding box is: friction gravity inertia lift
    Water boils at one hundred: degrees meters grams seconds
    A shape with four equal sides is a: square circle triangle pentagon
    The longest river in South America is the: Amazon Nile Danube Ganges
    The Mona Lisa is a famous: painting opera novel statue | Snow is: white black green red
    Lemons taste: sour salty sweet spicy
"""
CHOICES = tuple((start, tuple(endings.split())) for start, endings in (item.split(":") for item in lines(_ITEMS)))
